# Several engines in one process. The library exports no way to that, so the test takes its objects.
if(TUTTI_CHECKED)
  add_executable(engines_test unit/engines_test.c unit/network.c $<TARGET_OBJECTS:tutti>)
  target_include_directories(engines_test PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(engines_test PRIVATE -Wno-missing-field-initializers)
  target_link_libraries(engines_test PRIVATE $<TARGET_PROPERTY:tutti,LINK_LIBRARIES> PkgConfig::cmocka)
  add_seeded_test(engines $<TARGET_FILE:engines_test>)
endif()

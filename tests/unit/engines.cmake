# Several engines in one process. The library exports no way to that, so the test takes its objects. Other builds only
# list it, for the linter: linking their objects would repeat link-time optimization.
add_executable(engines_test unit/engines_test.c $<TARGET_OBJECTS:tutti>)
target_include_directories(engines_test PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_options(engines_test PRIVATE -Wno-missing-field-initializers -UNDEBUG)
target_link_libraries(engines_test PRIVATE $<TARGET_PROPERTY:tutti,LINK_LIBRARIES> PkgConfig::cmocka)
if(TUTTI_CHECKED)
  add_test(NAME engines COMMAND engines_test)
else()
  set_target_properties(engines_test PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

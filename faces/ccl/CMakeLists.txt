# One template and one source make both faces. The source is written with NCCL's types, and exports either prefix.
function(add_ccl ccl gpu Gpu Gp minor patch major_weight declare)
  string(TOUPPER ${ccl} CCL)
  string(TOUPPER ${Gp} GP)
  math(EXPR code "20000 + ${minor} * 100 + ${patch}")
  set(headers ${PROJECT_BINARY_DIR}/include/tutti/${ccl})
  configure_file(ccl.h.in ${headers}/${ccl}.h @ONLY)
  file(CONFIGURE OUTPUT ${ccl}.map CONTENT "{ global: ${ccl}*; p${ccl}*; local: *; };\n")

  add_library(${ccl} SHARED async.c collective.c comm.c create.c destroy.c error.c group.c memory.c unsupported.c)
  target_compile_definitions(${ccl} PRIVATE FACE_IS_${CCL} FACE_VERSION=${code} TUTTI_NO_GPU_HEADERS)
  target_compile_options(${ccl} PRIVATE -fno-plt -fno-semantic-interposition -Wno-unused-parameter)
  target_include_directories(${ccl} PRIVATE ${PROJECT_BINARY_DIR}/include/tutti/nccl INTERFACE ${headers})
  target_link_libraries(${ccl} PRIVATE tutti Threads::Threads)
  target_link_options(${ccl} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/${ccl}.map)
  # Each has a folder of its own, so that installing Tutti never shadows the vendor's library.
  set_target_properties(${ccl} PROPERTIES
    SOVERSION 2
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti/${ccl}
    INSTALL_RPATH "$ORIGIN/../.."
    BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS ${ccl} DESTINATION lib/tutti/${ccl})
  install(FILES ${headers}/${ccl}.h DESTINATION include/tutti/${ccl})
endfunction()

add_ccl(nccl cuda Cuda Cu 30 7 "((major) <= 2 && (minor) <= 8 ? 1000 : 10000)"
        "result nccl##name parameters; result pnccl##name parameters")
add_ccl(mccl musa Musa Mu 3 0 10000 "result mccl##name parameters")

# Every build runs this, but the header is rewritten only when it changes.
add_custom_target(git_info
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/git_info.cmake
  BYPRODUCTS git_info.h)
add_executable(mccl_version mccl_version.c git_info.h)
target_include_directories(mccl_version PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(mccl_version PRIVATE TUTTI_NO_GPU_HEADERS)
target_link_libraries(mccl_version PRIVATE mccl tutti)
set_target_properties(mccl_version PROPERTIES INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../lib/tutti/mccl")
install(TARGETS mccl_version DESTINATION bin)

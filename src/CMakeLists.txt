pkg_check_modules(sodium REQUIRED IMPORTED_TARGET GLOBAL libsodium)
# Their headers only: the libraries are loaded at run time.
pkg_check_modules(pmix pmix)
pkg_check_modules(ofi libfabric)
pkg_check_modules(ucx ucx)

add_subdirectory(kernel)

# The small calls cross several files, and every nanosecond of them shows.
if(NOT TUTTI_CHECKED AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)
endif()
add_compile_options(-fno-semantic-interposition -fno-plt -Wno-missing-field-initializers)
add_subdirectory(coll/plan)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS base/*.c boot/*.c link/*.c coll/shm/*.c diag/*.c device/*.c comm/*.c)
add_library(tutti SHARED ${sources} coll/call.c coll/coll.c)
add_subdirectory(device)
add_subdirectory(stack)
target_include_directories(tutti PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_include_directories(tutti SYSTEM PRIVATE ${pmix_INCLUDE_DIRS} ${ofi_INCLUDE_DIRS} ${ucx_INCLUDE_DIRS})
target_link_libraries(tutti PRIVATE tutti_kernel tutti_plan PkgConfig::hwloc PkgConfig::sodium Threads::Threads
                                    ${CMAKE_DL_LIBS} m)
# The service thread and the fork handlers outlive a dlclose().
target_link_options(tutti PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
set_target_properties(tutti PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}
                                       LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS tutti DESTINATION lib)

# The reader runs with none of the job's environment, so it is never instrumented.
pkg_check_modules(dw REQUIRED libdw) # its headers only: the library is loaded at run time
file(GLOB sources CONFIGURE_DEPENDS reader/*.c)
add_executable(tutti-stack ${sources} ../base/base.c)
target_include_directories(tutti-stack PRIVATE ${PROJECT_SOURCE_DIR}/include ..)
target_include_directories(tutti-stack SYSTEM PRIVATE ${dw_INCLUDE_DIRS})
target_compile_options(tutti-stack PRIVATE -fno-sanitize=all)
target_link_options(tutti-stack PRIVATE -fno-sanitize=all)
target_link_libraries(tutti-stack PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(tutti-stack PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti)
install(TARGETS tutti-stack DESTINATION lib/tutti)

file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(tutti PRIVATE ${sources})
add_dependencies(tutti tutti-stack)

# src/stack on its own, as a library that test_stack_reader.py puts beside a copy of the reader.
set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB sources CONFIGURE_DEPENDS ${src}/stack/*.c)
add_library(stack_driver SHARED driver.c ${sources} ${src}/base/base.c ${src}/boot/process.c ${src}/boot/sysfs.c)
target_include_directories(stack_driver PRIVATE ${PROJECT_SOURCE_DIR}/include ${src})
target_compile_options(stack_driver PRIVATE -Wno-missing-field-initializers -UNDEBUG)
target_link_libraries(stack_driver PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(stack_driver tutti-stack)

# The test builds its own copies, in several ways. This one has the compiler's warnings, and the build's sanitizer.
add_executable(stack_subject subject.c)
target_link_libraries(stack_subject PRIVATE stack_driver Threads::Threads)

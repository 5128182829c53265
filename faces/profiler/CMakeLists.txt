# Nothing links to it: NCCL opens it by this name, and closes it with its last communicator.
add_library(nccl-profiler-tutti MODULE plugin.c threads.c)
target_compile_options(nccl-profiler-tutti PRIVATE -fno-plt -Wno-unused-parameter -Wno-missing-field-initializers)
target_link_libraries(nccl-profiler-tutti PRIVATE tutti)
set_target_properties(nccl-profiler-tutti PROPERTIES C_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")
install(TARGETS nccl-profiler-tutti DESTINATION lib)

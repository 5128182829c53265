add_library(host_functions SHARED host_functions.c)
set_target_properties(host_functions PROPERTIES OUTPUT_NAME cuda SUFFIX .so.mock) # the plug-in knows it by this name
target_link_libraries(host_functions PRIVATE Threads::Threads)
add_executable(mock_nccl events.c main.c)
target_compile_options(mock_nccl PRIVATE -Wno-missing-field-initializers)
target_link_libraries(mock_nccl PRIVATE host_functions Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(mock_nccl nccl-profiler-tutti)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# The scripts build their own copies. These are for the tests, for a quick look at Tutti alone, and for the warnings.
foreach(program collectives patterns files rails)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE mpi_abi)
endforeach()
target_compile_options(collectives PRIVATE -O3)

foreach(program faults scaling)
  add_executable(bench_${program} ${program}.c)
  target_link_libraries(bench_${program} PRIVATE tutti)
endforeach()

add_executable(nccl_overhead nccl_overhead.c)
target_link_libraries(nccl_overhead PRIVATE nccl tutti)

add_executable(profiler_overhead profiler_overhead.c)
target_link_libraries(profiler_overhead PRIVATE ${CMAKE_DL_LIBS})

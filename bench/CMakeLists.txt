# `compare` builds its own copy for each library. This one is for the tests, and for a quick look at Tutti alone.
add_executable(collectives collectives.c)
target_compile_options(collectives PRIVATE -O3)
target_link_libraries(collectives PRIVATE mpi_abi)
set_target_properties(collectives PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

foreach(program files rails)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE mpi_abi)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()

add_executable(nccl_overhead nccl_overhead.c)
target_link_libraries(nccl_overhead PRIVATE nccl tutti)
set_target_properties(nccl_overhead PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# `faults` and `scaling` build their own copies too. These keep the sources under the compiler's warnings.
foreach(program faults scaling)
  add_executable(bench_${program} ${program}.c)
  target_link_libraries(bench_${program} PRIVATE tutti)
  set_target_properties(bench_${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()

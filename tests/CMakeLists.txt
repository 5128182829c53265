# Configure with -DBUILD_TESTING=ON. Test programs go to tests/ in the build folder, apart from what is installed.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

# A CTest test whose last argument is the seed.
function(add_seeded_test name)
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/unit/seeded.sh ${ARGN})
endfunction()

# Each of these registers its own CTest tests.
file(GLOB units CONFIGURE_DEPENDS unit/*.cmake)
foreach(unit ${units})
  include(${unit})
endforeach()

add_subdirectory(simulator simulator.dir) # the program takes the name of the folder

# The engine's programs, which pytest runs as jobs.
add_library(harness STATIC engine/harness.c)
target_link_libraries(harness PUBLIC tutti Threads::Threads m)
foreach(program properties scenarios)
  file(GLOB sources CONFIGURE_DEPENDS engine/${program}/*.c)
  add_executable(${program} ${sources})
  target_link_libraries(${program} PRIVATE harness)
endforeach()
if(NOT TUTTI_SANITIZE) # sanitizers have allocators and system calls of their own
  foreach(program allocations preempted)
    add_executable(${program} engine/${program}.c)
    target_link_libraries(${program} PRIVATE harness)
  endforeach()
  add_executable(checkpoint engine/checkpoint.c)
  target_link_libraries(checkpoint PRIVATE nccl ${CMAKE_DL_LIBS})
  target_compile_definitions(checkpoint PRIVATE TUTTI_NO_GPU_HEADERS)
  add_executable(instructions engine/instructions.c)
  target_link_libraries(instructions PRIVATE tutti mpi_abi nccl)
endif()
add_executable(growth engine/growth.c)
target_link_libraries(growth PRIVATE harness mpi_abi)
foreach(program faults recovery symptoms)
  add_executable(${program} engine/${program}.c)
  target_link_libraries(${program} PRIVATE harness)
endforeach()
add_executable(deny engine/deny.c)
add_library(yama MODULE engine/yama.c)
set_target_properties(yama PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_subdirectory(ccl)
add_subdirectory(profiler)
add_subdirectory(provider)
add_subdirectory(stack)

# The stand-in driver is held to the toolkit's header.
get_filename_component(toolkit "${TUTTI_NVCC}" DIRECTORY)
find_path(TUTTI_CUDA_HEADERS cuda.h HINTS ${toolkit}/.. ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES include)
if(TUTTI_NVCC AND TUTTI_CUDA_HEADERS)
  add_subdirectory(driver)
  add_subdirectory(device)
endif()

# MPI's, under each binary interface.
file(GLOB sources CONFIGURE_DEPENDS mpi/*.c)
foreach(library mpi_abi mpi openmpi)
  add_executable(checks_${library} ${sources})
  target_link_libraries(checks_${library} PRIVATE harness ${library} ${CMAKE_DL_LIBS})
  add_executable(dynamic_${library} dynamic/main.c)
  target_link_libraries(dynamic_${library} PRIVATE harness ${library})
endforeach()

add_executable(ends jobs/ends.c)
target_link_libraries(ends PRIVATE mpi_abi)
add_executable(places places/job.c)
target_link_libraries(places PRIVATE mpi_abi Threads::Threads)
add_executable(places_of_threads places/threads.c)
target_link_libraries(places_of_threads PRIVATE nccl Threads::Threads)
target_compile_definitions(places_of_threads PRIVATE TUTTI_NO_GPU_HEADERS)
foreach(library mpi_abi mpi openmpi)
  foreach(program calls hardware)
    add_executable(${program}_${library} jobs/${program}.c)
    target_link_libraries(${program}_${library} PRIVATE ${library})
  endforeach()
endforeach()

add_executable(trampoline_client trampoline/client.c)
target_link_libraries(trampoline_client PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(trampoline_client tutti_trampoline)

# test_packages.py builds its own copies. This one keeps the source under the compiler's warnings.
add_library(package_program OBJECT package/program.c)
target_include_directories(package_program PRIVATE ${PROJECT_SOURCE_DIR}/include)

# The same for test_fortran.py.
add_library(fortran_attribute OBJECT fortran/attribute.c)
target_link_libraries(fortran_attribute PRIVATE mpi_abi)

pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)

add_executable(tutti_cli
  cli.c info.c json.c main.c plan.c
  doctor/bus.c doctor/doctor.c doctor/findings.c doctor/gather.c doctor/host.c doctor/links.c doctor/nics.c
  doctor/transports.c
  perf/data.c perf/measure.c perf/operations.c perf/options.c perf/perf.c perf/plot.c perf/report.c
  run/deal.c run/environment.c run/faces.c run/flags.c run/hostfile.c run/job.c run/launcher.c run/layout.c
  run/mpi_launcher.c run/mpirun.c run/mpirun_environment.c run/mpirun_rank.c run/options.c run/output.c run/pattern.c
  run/plan.c run/policy.c run/rankfile.c run/run.c run/slurm.c run/spawn.c run/text_file.c run/time_limit.c
  run/topology.c run/variables.c
  watch/jobs.c watch/prometheus.c watch/rails.c watch/rates.c watch/stacks.c watch/status.c watch/text.c
  watch/top.c)
target_include_directories(tutti_cli PRIVATE .)
target_link_libraries(tutti_cli PRIVATE tutti PkgConfig::hwloc PkgConfig::jansson Threads::Threads m util)
set_target_properties(tutti_cli PROPERTIES OUTPUT_NAME tutti INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS tutti_cli DESTINATION bin)

# Any process of a job may get these two, so they are never instrumented. dlopen.c relies on an optimized tail call.
add_library(tutti-preload MODULE preload/dlopen.c preload/elf.c preload/loaded.c preload/restart.c)
target_include_directories(tutti-preload PRIVATE .)
target_compile_options(tutti-preload PRIVATE -O2 -foptimize-sibling-calls -fvisibility=hidden)
target_link_libraries(tutti-preload PRIVATE ${CMAKE_DL_LIBS})
add_library(tutti-commons MODULE preload/commons.c)
foreach(library tutti-preload tutti-commons)
  target_compile_options(${library} PRIVATE -fno-sanitize=all)
  target_link_options(${library} PRIVATE -fno-sanitize=all)
  set_target_properties(${library} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti/mpi)
  add_dependencies(tutti_cli ${library})
  install(TARGETS ${library} DESTINATION lib/tutti/mpi)
endforeach()

# The programs of nccl-tests are other names of `tutti perf`.
foreach(operation all_gather all_reduce alltoall barrier broadcast exscan gather reduce reduce_scatter scan scatter
                  sendrecv)
  file(MAKE_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  file(CREATE_LINK tutti ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${operation}_perf SYMBOLIC)
  install(FILES ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${operation}_perf DESTINATION bin)
endforeach()

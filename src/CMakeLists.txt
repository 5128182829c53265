pkg_check_modules(sodium REQUIRED IMPORTED_TARGET libsodium)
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
add_subdirectory(coll/schedule)

add_library(tutti SHARED
  base/aliases.c base/arena.c base/base.c base/heap.c base/lock.c base/loop.c base/pool.c base/settings.c base/wait.c
  boot/adapter.c boot/address.c boot/peer_info.c boot/connector.c boot/id.c boot/key.c boot/key_file.c boot/launcher.c
  boot/bootstrap.c boot/pmi.c boot/pmix.c boot/conn.c
  link/net/channel_receive.c link/net/fabric.c link/shm/cma.c link/net/flow.c link/shm/fifo.c link/mailbox.c link/message.c link/net/ofi.c
  link/net/wireup.c link/peer.c link/net/nic.c link/net/rail.c link/net/tcp.c link/net/channel_send.c link/net/ucx.c
  coll/call.c coll/coll.c
  coll/host/chain.c coll/host/block.c coll/host/host.c coll/host/lending.c coll/host/pipeline.c
  comm/attach.c comm/devices.c comm/proxy.c
  comm/fault.c comm/events.c comm/watchdog.c
  comm/collectives.c comm/comm.c comm/constructors.c comm/describe.c comm/engine.c comm/create.c
  comm/memory.c comm/messages.c comm/agree.c comm/operators.c comm/queue.c comm/request.c comm/task.c
  comm/inquiry/diagnosis.c comm/inquiry/query.c comm/inquiry/status.c comm/inquiry/visits.c
  diag/counters.c diag/explain.c diag/jobs.c diag/recorder.c diag/monitor.c diag/report.c diag/trace.c)
add_subdirectory(device)
target_include_directories(tutti PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_include_directories(tutti SYSTEM PRIVATE ${pmix_INCLUDE_DIRS} ${ofi_INCLUDE_DIRS} ${ucx_INCLUDE_DIRS})
target_link_libraries(tutti PRIVATE tutti_kernel tutti_schedule PkgConfig::hwloc PkgConfig::sodium Threads::Threads
                                    ${CMAKE_DL_LIBS} m)
# The service thread and the fork handlers outlive a dlclose().
target_link_options(tutti PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
set_target_properties(tutti PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}
                                       LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS tutti DESTINATION lib)

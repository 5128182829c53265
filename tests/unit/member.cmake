# The ranks that test_launchers.py, test_network.py and fuzz.py start.
foreach(program member echo)
  add_executable(${program} ${CMAKE_CURRENT_LIST_DIR}/../engine/${program}.c)
  target_link_libraries(${program} PRIVATE harness)
endforeach()

find_library(TUTTI_LIBFABRIC fabric)
if(TUTTI_LIBFABRIC)
  add_library(strict_provider SHARED strict.c)
  set_target_properties(strict_provider PROPERTIES OUTPUT_NAME fabric SOVERSION 1 C_VISIBILITY_PRESET default
                                                   LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(strict_provider PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endif()

add_executable(zero_copy zero_copy.c)
target_include_directories(zero_copy PRIVATE ../engine)
target_link_libraries(zero_copy PRIVATE harness ${CMAKE_DL_LIBS})

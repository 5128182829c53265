add_library(tutti_plan OBJECT
  aggregate.c algorithms.c buffers.c cost.c executor.c layout.c methods.c plan.c predict.c prefixed.c)
target_include_directories(tutti_plan PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)

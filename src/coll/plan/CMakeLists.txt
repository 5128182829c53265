add_library(tutti_plan OBJECT algorithms.c cost.c executor.c layout.c methods.c plan.c predict.c)
target_include_directories(tutti_plan PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)

add_library(tutti_schedule OBJECT algorithms.c choice.c layout.c methods.c plan.c predict.c schedule.c)
target_include_directories(tutti_schedule PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)

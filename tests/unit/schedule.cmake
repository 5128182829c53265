# The simulator stands in for the links, the host collectives and the arithmetic, so it takes the rest as sources.
set(base ${PROJECT_SOURCE_DIR}/src/base)
add_executable(schedule_test unit/schedule_test.c ${base}/base.c ${base}/pool.c ${base}/settings.c)
target_compile_options(schedule_test PRIVATE -O2)
target_link_libraries(schedule_test PRIVATE tutti_schedule)
add_test(NAME schedule COMMAND schedule_test)
target_link_options(schedule_test PRIVATE -Wl,--wrap=choice_best)

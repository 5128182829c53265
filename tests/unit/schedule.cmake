# The simulator stands in for the links, the host collectives and the arithmetic. It takes the rest as sources, since
# link-time optimization would see through --wrap.
set(src ${PROJECT_SOURCE_DIR}/src)
get_target_property(plan_sources tutti_plan SOURCES)
list(REMOVE_ITEM plan_sources predict.c)
list(TRANSFORM plan_sources PREPEND ${src}/coll/plan/)
file(GLOB schedule_sources CONFIGURE_DEPENDS unit/schedule/*.c)
add_executable(schedule_test ${schedule_sources} ${plan_sources}
                             ${src}/base/aliases.c ${src}/base/base.c ${src}/base/lock.c ${src}/base/log.c
                             ${src}/base/pool.c ${src}/base/settings.c)
target_include_directories(schedule_test PRIVATE ${PROJECT_SOURCE_DIR}/include ${src})
target_compile_options(schedule_test PRIVATE -O2 -Wno-missing-field-initializers)
target_link_libraries(schedule_test PRIVATE m)
target_link_options(schedule_test PRIVATE LINKER:--wrap=choice_best,--wrap=layout_init,--wrap=layout_free)
add_seeded_test(schedule $<TARGET_FILE:schedule_test>)

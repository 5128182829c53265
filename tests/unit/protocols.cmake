# The pure state machines of recovery, at a size that no simulator of whole engines can hold.
set(src ${PROJECT_SOURCE_DIR}/src)
add_executable(protocols_test unit/protocols_test.c ${src}/base/tree.c ${src}/comm/consensus.c ${src}/comm/eviction.c)
target_include_directories(protocols_test PRIVATE ${PROJECT_SOURCE_DIR}/include ${src})
target_compile_options(protocols_test PRIVATE -O2 -UNDEBUG -Wno-missing-field-initializers)
target_link_libraries(protocols_test PRIVATE m PkgConfig::cmocka)
add_seeded_test(protocols $<TARGET_FILE:protocols_test>)

add_library(tutti_kernel STATIC kernel.c strings.c)
target_include_directories(tutti_kernel PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
set_target_properties(tutti_kernel PROPERTIES C_VISIBILITY_PRESET hidden)

# These checks make the loops several times slower to compile. AddressSanitizer still sees every load and store.
if(TUTTI_SANITIZE MATCHES address)
  add_compile_options(-fno-sanitize=null,alignment,pointer-overflow,object-size,nonnull-attribute
                      -fno-sanitize-address-use-after-scope)
endif()

# Builds loops.c for one instruction set. It is optimized in every build type, because it relies on constants folding
# away, and the last two options keep the promised bits whatever flags the user adds.
function(tutti_kernel_set name)
  string(TOUPPER ${name} macro)
  add_library(tutti_kernel_${name} OBJECT loops.c)
  target_include_directories(tutti_kernel_${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(tutti_kernel_${name} PRIVATE KERNEL_${macro} KERNEL_SET=kernel_${name} KERNEL_NAME="${name}")
  target_compile_options(tutti_kernel_${name} PRIVATE ${ARGN} -O2 -g1 -fno-fast-math -ffp-contract=off)
  set_target_properties(tutti_kernel_${name} PROPERTIES C_VISIBILITY_PRESET hidden)
  target_sources(tutti_kernel PRIVATE $<TARGET_OBJECTS:tutti_kernel_${name}>)
endfunction()

tutti_kernel_set(plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  tutti_kernel_set(avx2 -mavx2 -mf16c -mprfchw)
  tutti_kernel_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprfchw)
else()
  tutti_kernel_set(neon)
endif()

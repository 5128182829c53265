# A user's project, which test_packages.py copies out of the checkout and builds on each package.
cmake_minimum_required(VERSION 3.16)
project(User C)

find_package(Tutti ${VERSION} EXACT REQUIRED COMPONENTS ${FACES})
foreach(face ${FACES})
  add_executable(${face} program.c)
  target_compile_definitions(${face} PRIVATE FACE_${face})
  target_link_libraries(${face} PRIVATE Tutti::${face})
endforeach()
target_include_directories(mpich PRIVATE mpich)

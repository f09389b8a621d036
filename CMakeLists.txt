cmake_minimum_required(VERSION 3.18)
project(mx_rec CXX)

set(MXREC_PYTHONS "" CACHE STRING "The interpreters to build mxrec_pybind for")
set(MXREC_PYBIND11_INCLUDE "" CACHE PATH "pybind11's include directory")
set(MXREC_OUTPUT_DIR "${CMAKE_BINARY_DIR}" CACHE PATH "The directory that holds the mx_rec package")
set(MXREC_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize: address,undefined or thread")
set(MXREC_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, to build in place of an installed one")
option(MXREC_TESTS "Build the engine's tests" OFF)
option(MXREC_ONE_UNIT "Compile the engine as one file, less optimized, which halves a build from nothing" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
# With no contraction a row gets the same bits from every instruction set and loop shape.
add_compile_options(-O2 -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(MXREC_ONE_UNIT)
  add_compile_options(-O1)
endif()
# Tests take longer to compile than to run, and most of all with a check inlined at each access.
if(MXREC_SANITIZE MATCHES address)
  add_compile_options(-Og --param=asan-instrumentation-with-call-threshold=0)
endif()
if(MXREC_SANITIZE)
  add_compile_options(-fsanitize=${MXREC_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${MXREC_SANITIZE})
  # The resolvers of target_clones run before a sanitizer's runtime is ready.
  add_compile_options(-DMXREC_NO_CLONES)
endif()
find_package(Threads REQUIRED)
# A directory's files are compiled as one, since most of the time goes into their common headers.
# So their file-local names must differ.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile each directory as one file")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS ops/engine/*.cc)
list(FILTER engine_sources EXCLUDE REGEX "ops/engine/(tests|tools)/")
if(NOT MXREC_SANITIZE)
  file(GLOB math_sources CONFIGURE_DEPENDS ops/engine/math/*.cc)
  set_source_files_properties(${math_sources} PROPERTIES COMPILE_OPTIONS -O3)
endif()
add_library(mxrec_engine SHARED ${engine_sources})
set_target_properties(mxrec_engine PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS engine_sources)
  get_filename_component(directory "${source}" DIRECTORY)
  get_filename_component(directory "${directory}" NAME)
  if(MXREC_ONE_UNIT)
    set(directory engine)
  endif()
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${directory})
endforeach()
target_include_directories(mxrec_engine PUBLIC ops)
target_compile_options(mxrec_engine PRIVATE -fno-semantic-interposition)
target_link_libraries(mxrec_engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# What the emulated card loads in place of CANN's libraries.
add_library(mxrec_emulated_acl MODULE ops/emulator/acl.cc)
target_link_libraries(mxrec_emulated_acl PRIVATE Threads::Threads)

file(GLOB op_sources CONFIGURE_DEPENDS ops/tf/*.cc)
add_library(mxrec_ops MODULE ${op_sources})
target_link_libraries(mxrec_ops PRIVATE mxrec_engine ${CMAKE_DL_LIBS})
set_target_properties(mxrec_ops PROPERTIES CXX_VISIBILITY_PRESET hidden)
add_dependencies(mxrec_ops mxrec_emulated_acl)
set_target_properties(mxrec_engine mxrec_ops mxrec_emulated_acl PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${MXREC_OUTPUT_DIR}/mx_rec/native"
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")

file(GLOB pybind_sources CONFIGURE_DEPENDS ops/pybind/*.cc)
foreach(python IN LISTS MXREC_PYTHONS)
  execute_process(
    COMMAND "${python}" -c "import sysconfig as s; print(s.get_config_var('py_version_nodot'), s.get_paths()['include'], s.get_config_var('EXT_SUFFIX'), sep=';', end='')"
    OUTPUT_VARIABLE facts)
  list(GET facts 0 version)
  list(GET facts 1 headers)
  list(GET facts 2 suffix)
  if(NOT EXISTS "${headers}/Python.h")
    message(FATAL_ERROR "${python} has no C headers in ${headers}. On Debian or Ubuntu, install python3-dev.")
  endif()
  add_library(mxrec_pybind_${version} MODULE ${pybind_sources})
  target_include_directories(mxrec_pybind_${version} SYSTEM PRIVATE "${MXREC_PYBIND11_INCLUDE}" "${headers}")
  target_compile_options(mxrec_pybind_${version} PRIVATE -O1)
  target_link_libraries(mxrec_pybind_${version} PRIVATE mxrec_engine)
  set_target_properties(mxrec_pybind_${version} PROPERTIES
    PREFIX "" OUTPUT_NAME mxrec_pybind SUFFIX "${suffix}" CXX_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY "${MXREC_OUTPUT_DIR}"
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/mx_rec/native")
endforeach()

if(MXREC_TESTS)
  include(cmake/gtest.cmake)
  file(GLOB test_sources CONFIGURE_DEPENDS ops/engine/tests/*.cc)
  add_executable(engine_tests ${test_sources})
  target_compile_options(engine_tests PRIVATE -O0)
  target_link_libraries(engine_tests PRIVATE mxrec_engine GTest::gtest_main)
  add_dependencies(engine_tests mxrec_emulated_acl)
  target_compile_definitions(engine_tests PRIVATE MXREC_EMULATED_ACL="$<TARGET_FILE:mxrec_emulated_acl>")
endif()

# Each file is a program of its own, built only when named: cmake --build DIR --target NAME.
file(GLOB tool_sources CONFIGURE_DEPENDS ops/engine/tools/*.cc)
foreach(source IN LISTS tool_sources)
  get_filename_component(tool "${source}" NAME_WE)
  add_executable(${tool} EXCLUDE_FROM_ALL "${source}")
  target_compile_options(${tool} PRIVATE -O3)
  target_link_libraries(${tool} PRIVATE mxrec_engine)
endforeach()

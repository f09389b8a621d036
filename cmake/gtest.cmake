# Defines GTest::gtest_main. The Makefile gives it the source, which serves a cross build too.
if(MXREC_GTEST_SOURCE)
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory("${MXREC_GTEST_SOURCE}" gtest EXCLUDE_FROM_ALL)
  # With none of this build's options, ccache gives the sanitizers' builds the same objects.
  set_target_properties(gtest gtest_main PROPERTIES COMPILE_OPTIONS -O0)
  if(NOT TARGET GTest::gtest_main)
    add_library(GTest::gtest_main ALIAS gtest_main)
  endif()
else()
  find_package(GTest CONFIG QUIET)
  if(NOT GTest_FOUND)
    message(FATAL_ERROR "The engine's tests need GoogleTest. Run make test-engine, which gets it, "
      "or set MXREC_GTEST_SOURCE to its source.")
  endif()
endif()

#pragma once

#include <string>

#include "engine/base/error.h"

namespace mxrec::staged {

// An error, in the form in which it goes to a step or to other ranks.
struct Failure {
  Code code;
  std::string text;

  // Of the exception that is being handled.
  static Failure Current() {
    try {
      throw;
    } catch (const Error& error) {
      return {error.code(), error.what()};
    } catch (const std::bad_alloc&) {
      return {Code::kResourceExhausted,
              "The host is out of memory. Lower device_vocabulary_size or host_vocabulary_size, or "
              "give the tables an SSD tier and max_ram_bytes."};
    } catch (const std::exception& error) {
      return {Code::kInternal, error.what()};
    }
  }
};

}  // namespace mxrec::staged

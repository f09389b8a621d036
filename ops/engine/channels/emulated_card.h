// The card's end of a channel, in the library of ops/emulator. A real card has no such functions.

#pragma once

#include "engine/channels/channel.h"

namespace mxrec::channels {

// Both wait for the host to create the channel, if it has not. They throw after `timeout`, and at
// once if the host destroys the channel.
Message ReadAsCard(int32_t device, const std::string& name, Timeout timeout);
void WriteAsCard(int32_t device, const std::string& name, const Message& message, Timeout timeout);

}  // namespace mxrec::channels

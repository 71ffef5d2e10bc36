#pragma once

#include <stdexcept>

namespace exlkit {

// Guards what Python passes in; it arrives there as a ValueError. Kernels check nothing.
inline void require(bool holds, const char* rule) {
    if (!holds) throw std::invalid_argument(rule);
}

}  // namespace exlkit

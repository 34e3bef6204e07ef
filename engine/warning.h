// Warnings. One is for a program that is probably wrong but might be meant. It goes to the standard error once per
// cause, reads like an Error, and ends with its name.
#pragma once

#include <string>

namespace shoal {

// Every warning becomes an Error, as with SHOAL_STRICT=1. For the whole process.
void set_strict(bool on);
// Silences the warning of this name in the whole process, also when strict: the program means it.
void allow(const std::string& warning);

namespace detail {
// Undoes allow(), for tests.
void disallow(const std::string& warning);
}  // namespace detail

}  // namespace shoal

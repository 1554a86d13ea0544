#pragma once

#include <wordexp.h>

#include <string>

namespace ropejit {

/// Replaces a leading `~` or `~user` by that home directory. A shell does not in `--option=~/x`, in
/// quotes or in a container's settings. The path of an unknown user stays as it is.
inline std::string expand_home(std::string path) {
  const std::string head = path.substr(0, path.find('/'));
  wordexp_t words{};
  if (!head.starts_with('~') || ::wordexp(head.c_str(), &words, WRDE_NOCMD) != 0) return path;
  if (words.we_wordc == 1) path.replace(0, head.size(), words.we_wordv[0]);
  ::wordfree(&words);
  return path;
}

}  // namespace ropejit

// JSON Lines to texts: the one parser behind every command that reads a corpus.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

namespace shards {

enum class Fault { none, not_utf8, not_json, not_object, trailing, too_deep, no_text, not_string, surrogate };

// A line that is not blank. Offsets count bytes of the block.
struct Record {
  size_t line = 0, begin = 0, end = 0;
  Fault fault = Fault::none;
  size_t value_begin = 0, value_end = 0;  // the text as it is written, quotes included
  std::string_view text;
  bool held_out = false;
};

class Records {
 public:
  Records(std::string_view block, std::string_view text_key, double held_out);

  // The texts on one side of the split, without the empty ones.
  std::vector<std::string_view> texts(bool held_out) const;

  std::vector<Record> all;

 private:
  std::unique_ptr<char[]> buffer_;  // a padded copy of the block, in which texts are unescaped
};

size_t count_lines(std::string_view block);

}  // namespace shards

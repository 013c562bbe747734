// What each character is. The answers come from `tokenizers`, a page at a time, so its Unicode version is ours.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

namespace shards {

// For each set of characters, its members in one page of 256, as ranges of offsets.
using PageRanges = std::vector<std::vector<std::pair<int, int>>>;
using DescribePage = std::function<PageRanges(int page)>;

// The printable character by which a byte-level vocabulary spells a byte.
constexpr char32_t byte_character(uint8_t byte) {
  if (byte <= ' ') return 256 + byte;
  if (byte >= 0x7F && byte <= 0xA0) return 256 + 33 + byte - 0x7F;
  return byte == 0xAD ? 256 + 67 : byte;
}

// Characters that are in the same sets form a class. One thread owns each instance.
class Characters {
 public:
  static constexpr int kClasses = 256;
  static constexpr uint8_t kEnd = 0;  // the class of the end of the text, which is in no set

  explicit Characters(const DescribePage& describe) : describe_(describe) {}

  uint8_t class_of(char32_t character) {
    if (!page_start_[character >> 8]) load(character >> 8);
    return classes_[page_start_[character >> 8] + (character & 255)];
  }

  bool in_set(uint8_t of_class, int set) const { return sets_[of_class] >> set & 1; }

 private:
  void load(int page) {
    std::array<uint64_t, 256> sets{};
    PageRanges ranges = describe_(page);
    for (size_t set = 0; set < ranges.size(); ++set)
      for (auto [begin, end] : ranges[set])
        for (int i = begin; i < end; ++i) sets.at(i) |= uint64_t{1} << set;
    size_t start = classes_.size();
    for (uint64_t membership : sets) {
      size_t found = std::find(sets_.begin() + 1, sets_.end(), membership) - sets_.begin();
      if (found == kClasses) throw std::overflow_error("the tokenizer tells over 255 kinds of character apart");
      if (found == sets_.size()) sets_.push_back(membership);
      classes_.push_back(uint8_t(found));
    }
    page_start_[page] = uint32_t(start);
  }

  const DescribePage& describe_;
  std::array<uint32_t, 0x1100> page_start_{};  // 0 until the page is loaded
  std::vector<uint8_t> classes_{0};
  std::vector<uint64_t> sets_{0};
};

}  // namespace shards

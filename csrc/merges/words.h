// Counts the Arabic words of a text. Memory follows the distinct words.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace merges {

class Words {
 public:
  // A word is a run of `letters`, or a run of `signs` with the `punctuation` just before it.
  Words(const std::u16string& letters, const std::u16string& signs, const std::u16string& punctuation, size_t longest)
      : longest_(longest) {
    for (const char16_t character : punctuation) kinds_[character] = kPunctuation;
    for (const char16_t character : signs) kinds_[character] = kSign;
    for (const char16_t character : letters) kinds_[character] = kLetter;
  }

  void add(const std::u16string& text) {
    for (size_t at = 0; at < text.size();) {
      const size_t first = at;
      const Kind kind = kinds_[text[at++]];
      if (kind != kLetter && kind != kSign) continue;
      while (at < text.size() && at - first < longest_ && kinds_[text[at]] == kind) ++at;
      size_t begin = first;
      while (kind == kSign && begin && first - begin < kMostPunctuation && kinds_[text[begin - 1]] == kPunctuation) {
        --begin;
      }
      if (begin && text[begin - 1] == u' ') --begin;
      count(std::u16string_view(text).substr(begin, at - begin));
    }
  }

  std::vector<std::pair<std::u16string_view, int64_t>> counts() const {
    std::vector<std::pair<std::u16string_view, int64_t>> found;
    for (const Slot& slot : slots_) {
      if (slot.count) found.emplace_back(word_of(slot), slot.count);
    }
    return found;
  }

 private:
  enum Kind : uint8_t { kOther, kLetter, kSign, kPunctuation };
  static constexpr size_t kMostPunctuation = 3;

  struct Slot {
    int64_t count = 0;
    size_t offset = 0;
    uint32_t length = 0, hash = 0;
  };

  // FNV-1a, not std::hash: the order of the words is then the same on every platform.
  static uint32_t hash_of(std::u16string_view word) {
    uint64_t hash = 14695981039346656037u;
    for (const char16_t character : word) hash = (hash ^ character) * 1099511628211u;
    return hash ^ hash >> 32;
  }

  std::u16string_view word_of(const Slot& slot) const { return {text_.data() + slot.offset, slot.length}; }

  Slot& find(std::u16string_view word, uint32_t hash) {
    for (size_t at = hash;; ++at) {
      Slot& slot = slots_[at & (slots_.size() - 1)];
      if (!slot.count || (slot.hash == hash && word_of(slot) == word)) return slot;
    }
  }

  void count(std::u16string_view word) {
    const uint32_t hash = hash_of(word);
    Slot& slot = find(word, hash);
    if (slot.count++) return;
    slot = {1, text_.size(), uint32_t(word.size()), hash};
    text_ += word;
    if (2 * ++distinct_ <= slots_.size()) return;
    for (const Slot& old : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (old.count) find(word_of(old), old.hash) = old;
    }
  }

  std::array<Kind, 0x10000> kinds_{};
  size_t longest_, distinct_ = 0;
  std::u16string text_;
  std::vector<Slot> slots_ = std::vector<Slot>(64);  // open addressing, at most half full
};

}  // namespace merges

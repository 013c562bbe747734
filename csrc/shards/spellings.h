// A vocabulary's ids by spelling.
#pragma once

#include <optional>
#include <vector>

#include "shards/bytes.h"

namespace shards {

// Flat, because a standard map's nodes cost a few waits for memory at every look-up.
class Spellings {
 public:
  explicit Spellings(const std::vector<std::pair<std::string_view, uint32_t>>& vocabulary) {
    size_t size = 2;
    while (size < 2 * vocabulary.size()) size *= 2;
    slots_.resize(size);
    for (auto [token, id] : vocabulary) {
      uint64_t hash = content_hash(token);
      size_t at = hash & (size - 1);
      while (slots_[at].tag) at = (at + 1) & (size - 1);
      slots_[at] = {tag_of(hash), id, uint32_t(text_.size()), uint32_t(token.size())};
      text_ += token;
    }
  }

  std::optional<uint32_t> find(std::string_view token) const {
    uint64_t hash = content_hash(token);
    for (size_t at = hash & (slots_.size() - 1); slots_[at].tag; at = (at + 1) & (slots_.size() - 1)) {
      const Slot& slot = slots_[at];
      if (slot.tag == tag_of(hash) && std::string_view(text_.data() + slot.start, slot.size) == token) return slot.id;
    }
    return std::nullopt;
  }

 private:
  struct Slot {
    uint32_t tag, id, start, size;
  };

  static uint32_t tag_of(uint64_t hash) { return hash >> 32 | 1; }

  std::vector<Slot> slots_;
  std::string text_;
};

}  // namespace shards

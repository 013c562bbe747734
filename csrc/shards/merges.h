// Applying merges: in each word the pair of lowest rank merges first, from the left.
#pragma once

#include "shards/pairs.h"

namespace shards {

// A word's ids in a pool.
struct Span {
  size_t start = 0, count = 0;
};

struct Merges {
  // Shortens each word in place, by the merges below `rank_limit`.
  void apply(const std::vector<Span*>& words, uint32_t* pool, uint32_t rank_limit) const;

  Pairs pairs;
  std::vector<uint32_t> merged;  // the new id, by rank
};

}  // namespace shards

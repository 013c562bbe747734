#include "shards/pairs.h"

#include <numeric>
#include <utility>

namespace shards {

Pairs::Pairs(const std::vector<uint64_t>& entries) {
  while (size_t{4} << (64 - bucket_shift_) < entries.size()) --bucket_shift_;
  for (slot_count_ = entries.size() * 5 / 4 + 16; !place(entries);) slot_count_ *= 2;
}

// Finds for each bucket, the fullest first, a seed that sends all its pairs to vacant slots.
bool Pairs::place(const std::vector<uint64_t>& entries) {
  constexpr uint32_t kEnd = ~0u;
  size_t count = size_t{1} << (64 - bucket_shift_);
  std::vector<uint32_t> first(count, kEnd), next(entries.size()), sizes(count);  // a list for each, latest first
  for (uint32_t i = 0; i < entries.size(); ++i) {
    size_t number = hash(entries[i] >> 21) >> bucket_shift_;
    next[i] = std::exchange(first[number], i);
    ++sizes[number];
  }
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) { return sizes[a] > sizes[b]; });

  buckets_.assign(count, {});
  slots_.assign(slot_count_, kVacant);
  std::vector<uint64_t> members;
  for (uint32_t number : order) {
    members.clear();
    for (uint32_t i = first[number]; i != kEnd; i = next[i]) {
      auto same_pair = [&](uint64_t other) { return other >> 21 == entries[i] >> 21; };
      if (std::none_of(members.begin(), members.end(), same_pair)) members.push_back(entries[i]);
    }
    if (!place(buckets_[number], members)) return false;
  }
  return true;
}

bool Pairs::place(Bucket& bucket, const std::vector<uint64_t>& members) {
  for (uint64_t entry : members) bucket.filter |= 1 << filter_bit(hash(entry >> 21));
  auto place_of = [&](size_t i) -> uint64_t& { return slots_[slot(hash(members[i] >> 21), bucket.seed)]; };
  for (size_t placed = 0; placed < members.size();) {
    if (place_of(placed) == kVacant) {
      place_of(placed) = members[placed];
      ++placed;
      continue;
    }
    while (placed) place_of(--placed) = kVacant;
    if (!++bucket.seed) return false;
  }
  return true;
}

}  // namespace shards

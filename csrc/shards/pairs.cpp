#include "shards/pairs.h"

#include <numeric>

namespace shards {

Pairs::Pairs(const std::vector<uint64_t>& entries) {
  while (size_t{4} << (64 - bucket_shift_) < entries.size()) --bucket_shift_;
  for (slot_count_ = entries.size() * 5 / 4 + 16; !place(entries);) slot_count_ *= 2;
}

// Finds for each bucket, the fullest first, a seed that sends all its pairs to vacant slots.
bool Pairs::place(const std::vector<uint64_t>& entries) {
  std::vector<std::vector<uint64_t>> buckets(size_t{1} << (64 - bucket_shift_));
  for (uint64_t entry : entries) {
    auto& bucket = buckets[hash(entry >> 21) >> bucket_shift_];
    auto twin = std::find_if(bucket.begin(), bucket.end(), [&](uint64_t other) { return other >> 21 == entry >> 21; });
    if (twin == bucket.end())
      bucket.push_back(entry);
    else
      *twin = std::max(*twin, entry);
  }
  std::vector<uint32_t> order(buckets.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) { return buckets[a].size() > buckets[b].size(); });

  buckets_.assign(buckets.size(), {});
  slots_.assign(slot_count_, kVacant);
  for (uint32_t number : order) {
    const auto& bucket = buckets[number];
    for (uint64_t entry : bucket) buckets_[number].filter |= 1 << filter_bit(hash(entry >> 21));
    auto place_of = [&](size_t i) -> uint64_t& { return slots_[slot(hash(bucket[i] >> 21), buckets_[number].seed)]; };
    for (size_t placed = 0; placed < bucket.size();) {
      if (place_of(placed) == kVacant) {
        place_of(placed) = bucket[placed];
        ++placed;
        continue;
      }
      while (placed) place_of(--placed) = kVacant;
      if (!++buckets_[number].seed) return false;
    }
  }
  return true;
}

}  // namespace shards

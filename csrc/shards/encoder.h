// Documents to ids.
//
// Running the steps and BPE over every word is slow, so text is first cut into chunks before its spaces, and each
// chunk's ids are cached. A cut is made only where no step and no merge can see across it, which is worked out from
// the tokenizer's own rules for each character that precedes a space.
#pragma once

#include <memory>
#include <mutex>

#include "shards/bpe.h"
#include "shards/cache.h"
#include "shards/records.h"
#include "shards/steps.h"
#include "shards/writer.h"

namespace shards {

class Worker;

// Any number of threads may call `encode` at once.
class Encoder {
 public:
  Encoder(Rules rules, const BpeModel& model, int cache_bits);
  ~Encoder();

  Tokens encode(const Records& records, bool held_out);

 private:
  const Rules rules_;
  const Bpe bpe_;
  const int cache_bits_;
  std::mutex mutex_;
  std::shared_ptr<Cache> cache_;
  std::vector<std::unique_ptr<Worker>> idle_;
};

}  // namespace shards

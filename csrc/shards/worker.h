// One thread's part of the encoder.
#pragma once

#include "shards/splitter.h"
#include "shards/words.h"
#include "shards/writer.h"

namespace shards {

class Worker : private Splitter::Listener {
 public:
  Worker(const Rules& rules, const Bpe& bpe);

  // The texts must be valid UTF-8 and not empty, each followed by kPadding readable bytes.
  Tokens encode(const std::vector<std::string_view>& documents, const std::shared_ptr<Cache>& cache);

 private:
  struct Chunk {
    std::string_view text() const { return {begin, size}; }

    const char* begin;
    uint32_t size, hash;
    const char* entry;   // in the cache; or else
    uint32_t words_end;  // in words_
    Role role;
    Cache::Roles cache_as;
  };

  const char* gather(std::string_view document, const char* begin);
  void flush();
  size_t split_new_chunk(size_t number);
  void encode_long(std::string_view chunk, Role role);
  void drain_words();
  void start_document();
  void on_word(std::string_view word) override;
  void on_id(uint32_t id) override;

  const Rules& rules_;
  Splitter splitter_;
  CacheUser cache_;
  Words words_;
  std::vector<Chunk> chunks_;
  size_t gathered_ = 0;
  Chunk* in_hand_ = nullptr;  // none while a long one is split
  Ids out_;
  std::vector<size_t> starts_;  // of the documents in out_
};

}  // namespace shards

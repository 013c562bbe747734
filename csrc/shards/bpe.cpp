#include "shards/bpe.h"

#include "shards/bytes.h"
#include "shards/characters.h"

namespace shards {
namespace {

constexpr uint8_t kEdge = 0xFF;  // never in UTF-8, so it can stand for what lies beyond a word

bool is_arabic(char32_t character) { return character >> 8 == 0x06; }

char32_t first_character(std::string_view text) {
  const char* at = text.data();
  return next_character(at);
}

std::string utf8(char32_t character) {
  char buffer[4];
  return {buffer, put_character(character, buffer)};
}

}  // namespace

Bpe::Bpe(const BpeModel& model)
    : byte_level_(model.byte_level),
      ignore_merges_(model.ignore_merges),
      space_(model.space),
      space_text_(utf8(model.space)),
      vocabulary_(model.vocabulary),
      byte_fallback_(model.byte_fallback) {
  read_symbols(model);
  read_merges(model);
}

void Bpe::read_symbols(const BpeModel& model) {
  for (auto [token, id] : model.vocabulary) {
    const char* after_first = token.data();
    char32_t first = next_character(after_first);
    if (after_first != token.data() + token.size()) continue;
    if (first >= symbols_.size()) symbols_.resize(first + 1, kNone);
    symbols_[first] = id;
  }
  for (int byte = 0; byte < 256; ++byte) byte_symbols_[byte] = symbol(byte_character(byte));
}

void Bpe::read_merges(const BpeModel& model) {
  std::vector<uint64_t> entries;
  std::vector<uint32_t> first_use;  // by id
  std::string space = utf8(unit(space_)), joined;
  for (auto [left, right] : model.merges) {
    uint32_t rank = merges_.merged.size(), ids[] = {vocabulary_.find(left).value(), vocabulary_.find(right).value()};
    entries.push_back(Pairs::entry(ids[0], ids[1], rank));
    merges_.merged.push_back(vocabulary_.find(joined.assign(left).append(right)).value());
    for (uint32_t id : ids) {
      if (id >= first_use.size()) first_use.resize(id + 1, kNone);
      first_use[id] = std::min(first_use[id], rank);
    }
    if (left.empty() || right.substr(0, space.size()) != space) continue;
    joins_space_.insert(last_character(left));
    if (may_end_in_arabic(left)) phrase_rank_ = std::min(phrase_rank_, rank);
  }
  merges_.pairs = Pairs(entries);
  if (byte_level_) find_letters(model, first_use);
}

bool Bpe::may_end_in_arabic(std::string_view token) const {
  char32_t last = last_character(token);
  if (!byte_level_) return is_arabic(last);
  token.remove_suffix(utf8(last).size());
  if (!token.empty()) return last_character(token) >> 2 == 0xD8 >> 2;
  for (int byte = 0x80; byte < 0xC0; ++byte)
    if (last == byte_character(byte)) return true;
  return false;
}

// Half the merges in an Arabic word only put its letters together. One can be done at the outset if no earlier merge
// uses the letter, or could take either of its bytes away to a neighbour.
void Bpe::find_letters(const BpeModel& model, const std::vector<uint32_t>& first_use) {
  for (char32_t letter = 0x80; letter < letters_.size(); ++letter) {
    uint32_t rank = merges_.pairs.rank(byte_symbols_[0xC0 | letter >> 6], byte_symbols_[0x80 | (letter & 0x3F)]);
    if (rank == kNone) continue;
    uint32_t id = merges_.merged[rank];
    if (id >= first_use.size() || first_use[id] > rank) letters_[letter] = {id, rank};
  }
  std::array<uint8_t, 0x200> byte_of{};
  for (int byte = 0; byte < 256; ++byte) byte_of[byte_character(byte)] = byte;
  takes_second_.assign(1 << 16, kNone);
  takes_first_.assign(1 << 16, kNone);
  for (uint32_t rank = model.merges.size(); rank--;) {
    auto [left, right] = model.merges[rank];
    if (left.empty() || right.empty()) continue;
    size_t seam = byte_of[last_character(left) % 0x200] << 8 | byte_of[first_character(right) % 0x200];
    if (right.size() <= 2) takes_second_[seam] = rank;
    if (left.size() <= 2) takes_first_[seam] = rank;
  }
  // A byte that is dropped hides the true neighbour.
  for (int byte = 0; byte < kEdge; ++byte)
    for (int other = 0; other < 256 && byte_symbols_[byte] == kNone; ++other)
      takes_second_[byte << 8 | other] = takes_first_[other << 8 | byte] = 0;
}

// How the vocabulary spells the end of a character.
char32_t Bpe::unit(char32_t character) const { return byte_level_ ? byte_character(last_byte(character)) : character; }

std::optional<uint32_t> Bpe::whole(std::string_view word) const {
  if (!ignore_merges_) return std::nullopt;
  std::string spelled;
  if (byte_level_) {
    spelled.resize(2 * word.size());
    char* end = spelled.data();
    for (char byte : word) end = put_character(byte_character(byte), end);
    word = {spelled.data(), size_t(end - spelled.data())};
  }
  return vocabulary_.find(word);
}

size_t Bpe::word_end(std::string_view phrase) const {
  for (size_t at = 0; (at = phrase.find(space_text_, at + 1)) != std::string_view::npos;) {
    char32_t last = last_character(phrase.substr(0, at));
    if (is_arabic(last) && is_known(last) && (!byte_level_ || symbol(0xC0 | last >> 6) != kNone)) return at;
  }
  return phrase.size();
}

Span Bpe::spell(std::string_view word, Ids& pool, uint32_t rank_limit) const {
  uint32_t* ids = pool.reserve(word.size());
  Span span{pool.size(), byte_level_ ? spell_bytes(word, ids, rank_limit) : spell_characters(word, ids)};
  pool.grow(span.count);
  return span;
}

size_t Bpe::spell_bytes(std::string_view word, uint32_t* ids, uint32_t rank_limit) const {
  size_t count = 0;
  auto put = [&](uint32_t id) { count += (ids[count] = id) != kNone; };
  auto at = [&](size_t i) { return i < word.size() ? uint8_t(word[i]) : kEdge; };
  for (size_t i = 0; i < word.size(); ++i) {
    uint8_t lead = word[i];
    if (lead >> 5 != 0b110 || i + 1 == word.size()) {
      put(byte_symbols_[lead]);
      continue;
    }
    uint8_t previous = at(i - 1), second = word[++i];
    Letter letter = letters_[(lead & 0x1F) << 6 | (second & 0x3F)];
    uint32_t rival = std::min({rank_limit, takes_second_[previous << 8 | lead], takes_first_[second << 8 | at(i + 1)]});
    uint32_t choices[][2] = {{byte_symbols_[lead], byte_symbols_[second]}, {letter.id, kNone}};
    for (uint32_t id : choices[letter.rank < rival]) put(id);
  }
  return count;
}

size_t Bpe::spell_characters(std::string_view word, uint32_t* ids) const {
  size_t count = 0;
  for (const char *at = word.data(), *end = at + word.size(); at != end;) {
    const char* first = at;
    if ((ids[count] = symbol(next_character(at))) != kNone)
      ++count;
    else if (!byte_fallback_.empty())
      while (first != at) ids[count++] = byte_fallback_[uint8_t(*first++)];
  }
  return count;
}

}  // namespace shards

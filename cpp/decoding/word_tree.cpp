#include "decoding/word_tree.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <tuple>
#include <utility>

namespace asrloss::decoding {
namespace {

using Branches = std::vector<std::vector<WordTree::Branch>>;

// A token's symbols up to the end of a word: separators, if any, and then other symbols.
struct Stretch {
  bool is_separated = false;
  std::vector<int32_t> symbols;
};

std::vector<Stretch> split_stretches(const std::vector<int32_t>& symbols, int32_t separator) {
  std::vector<Stretch> stretches(1);
  for (const int32_t symbol : symbols) {
    if (symbol != separator) {
      stretches.back().symbols.push_back(symbol);
      continue;
    }
    if (!stretches.back().symbols.empty()) stretches.emplace_back();
    stretches.back().is_separated = true;
  }
  return stretches;
}

// The state that a separator and then `symbols` lead to, or kNone.
int32_t state_after(const Trie& tree, const std::vector<int32_t>& symbols) {
  int32_t node = WordTree::kSeparated;
  for (const int32_t symbol : symbols) {
    if (node != kNone) node = tree.find(node, symbol);
  }
  return node;
}

// A branch for each stretch of the tree that a token spells.
Branches find_branches(const Trie& tree, const Pieces& pieces, bool are_tokens) {
  Trie backwards;
  std::multimap<int32_t, int32_t> tokens;
  for (const auto& [token, symbols] : pieces) {
    tokens.emplace(backwards.insert(0, symbols.rbegin(), symbols.rend()), token);
  }
  Branches branches(tree.size());
  for (int32_t node = 0; node < tree.size(); ++node) {
    if (are_tokens && tree.parent(node) != kNone) {
      branches[tree.parent(node)].push_back({tree.symbol(node), node});
    }
    for (int32_t at = node, suffix = 0; suffix != kNone && tree.parent(at) != kNone;) {
      suffix = backwards.find(suffix, tree.symbol(at));
      at = tree.parent(at);
      for (auto [token, end] = tokens.equal_range(suffix); token != end; ++token) {
        branches[at].push_back({token->second, node});
      }
    }
  }
  return branches;
}

bool begins_letter(int32_t byte) { return byte < 0x80 || byte >= 0xC0; }

// Raises a part of a promise to `value`. What is possible stays so.
void raise_to(float& part, double value) {
  if (value == kImpossible) return;
  part = std::max(part, static_cast<float>(std::clamp<double>(value, -FLT_MAX, FLT_MAX)));
}

}  // namespace

WordTree::WordTree(const Vocabulary& vocabulary, LanguageModel model, Hotwords hotwords)
    : lm_(std::move(model)),
      hotwords_(std::move(hotwords)),
      no_silence_(vocabulary.silence.token == kNone ? 0
                                                    : std::log1p(-vocabulary.silence.probability)),
      is_open_(vocabulary.unknown_symbol && vocabulary.separator != kNone),
      letter_log_prob_(vocabulary.letter_log_prob),
      best_unknown_(vocabulary.unknown_symbol ? lm_.best(*vocabulary.unknown_symbol)
                                              : kImpossible) {
  // First words hang from kBeforeFirst and later ones from kSeparated, unless one tree serves both.
  const bool two_trees = std::any_of(vocabulary.spellings.begin(), vocabulary.spellings.end(),
                                     [](const Spelling& s) { return s.kind == Spelling::kFirst; });
  add_words(vocabulary, two_trees);
  add_branches(vocabulary, two_trees);
}

bool WordTree::has_branch(int32_t state, int32_t token) const {
  const Range<Branch> all = branches_[state];
  const Branch* found = std::partition_point(
      all.first, all.last, [&](const Branch& branch) { return branch.token < token; });
  return found != all.last && found->token == token;
}

int32_t WordTree::new_letters(int32_t state, const Branch& branch) const {
  int32_t count = new_letters_[state];
  for (const int32_t symbol : letters(branch).symbols) {
    if (count > 0 || state == kUnknown) {
      count += begins_letter(symbol) ? 1 : 0;
    } else {  // The first new byte may lie within a letter.
      state = tree_.find(state, symbol);
      count = state == kNone ? 1 : new_letters_[state];
    }
  }
  return count;
}

void WordTree::offer(Promise& promise, const Ending& ending, double log_prob) const {
  if (ending.is_unknown()) {
    raise_to(promise.unknown, log_prob + letter_log_prob_ * ending.letters);
  } else {
    raise_to(promise.lm, log_prob);
    raise_to(promise.weight, ending.weight);
  }
}

void WordTree::add_words(const Vocabulary& vocabulary, bool two_trees) {
  std::vector<std::vector<Ending>> endings(kPrefixes);
  new_letters_.resize(kPrefixes);
  promises_.resize(kPrefixes);
  for (const Spelling& spelling : vocabulary.spellings) {
    const std::vector<int32_t>& symbols = spelling.symbols;
    // In an open tree, a word that the model rules out must not come back as an unknown one.
    if (symbols.empty() || (!is_open_ && lm_.guess(spelling.lm_symbol) == kImpossible)) continue;
    const auto credit = vocabulary.credits.find(spelling.word);
    for (const int32_t root : {kBeforeFirst, kSeparated}) {
      if (root == kBeforeFirst ? !two_trees : spelling.kind == Spelling::kFirst) continue;
      int32_t node = root;
      for (size_t i = 0; i < symbols.size(); ++i) {
        if (credit != vocabulary.credits.end()) {
          const double share = static_cast<double>(i) / static_cast<double>(symbols.size());
          raise_to(promises_[node].credit, credit->second * share);
        }
        node = tree_.insert(node, symbols[i]);
        new_letters_.resize(tree_.size(), 1);
        if (spelling.lm_symbol != vocabulary.unknown_symbol) new_letters_[node] = 0;
        promises_.resize(tree_.size());
      }
      endings.resize(tree_.size());
      endings[node].push_back({spelling.word, spelling.lm_symbol, spelling.weight,
                               spelling.kind == Spelling::kUnknown ? 1 : kNone});
    }
  }
  for (int32_t node = kUnknown; is_open_ && node < tree_.size(); ++node) {
    if (const int32_t parent = tree_.parent(node); parent != kNone && new_letters_[parent] > 0) {
      new_letters_[node] = new_letters_[parent] + (begins_letter(tree_.symbol(node)) ? 1 : 0);
    }
    const int32_t symbol = vocabulary.unknown_symbol.value_or(kNone);
    const Ending unknown{kNone, symbol, 0, new_letters_[node] + 1};
    if (endings[node].empty()) endings[node].push_back(unknown);
    offer(promises_[node], unknown, lm_.guess(symbol) + letter_log_prob_);
  }
  for (int32_t node = tree_.size() - 1; node >= kPrefixes; --node) {
    Promise& promise = promises_[tree_.parent(node)];
    raise_to(promise.lm, promises_[node].lm);
    raise_to(promise.weight, promises_[node].weight);
    raise_to(promise.unknown, promises_[node].unknown);
    for (const Ending& ending : endings[node]) offer(promise, ending, lm_.guess(ending.lm_symbol));
  }
  endings_ = Lists(endings);
}

int32_t WordTree::add_letters(const std::vector<int32_t>& symbols) {
  constexpr uint64_t kBase = 0x9e3779b97f4a7c15;
  if (!is_open_) return 0;
  Letters& letters = letters_.emplace_back();
  letters.symbols = symbols;
  for (const int32_t symbol : symbols) {
    letters.factor *= kBase;
    letters.sum = letters.sum * kBase + scramble(1 + symbol);
  }
  return static_cast<int32_t>(letters_.size()) - 1;
}

// Adds the new letters and the promises of a branch that leaves `from`.
void WordTree::complete(Branch& branch, int32_t from) const {
  if (branch.state == kUnknown) {
    branch.new_letters = new_letters(from == kUnknown ? kUnknown : kSeparated, branch);
  }
  if (branch.rest == kNone) branch.longer = promises_[branch.state];
  for (const Ending& ending : endings_[branch.state]) {
    offer(branch.ending, ending, lm_.best(ending.lm_symbol));
    if (branch.rest != kNone || hotwords_.may_match(ending.word)) {
      raise_to(branch.ending.credit, hotwords_.most());
    }
  }
}

void WordTree::add_branches(const Vocabulary& vocabulary, bool two_trees) {
  const int32_t separator = vocabulary.separator;
  const Silence silence = vocabulary.silence;
  const auto after = [&](const Stretch& stretch) {
    const int32_t state = state_after(tree_, stretch.symbols);
    return state == kNone && is_open_ ? kUnknown : state;
  };

  // A token's first stretch is a branch, and each later one is the rest of the one before.
  Pieces unseparated;
  std::vector<Branch> separated;
  std::map<int32_t, std::pair<int32_t, int32_t>> rest_and_letters;
  if (vocabulary.pieces.empty() && separator != kNone) separated.push_back({separator, kSeparated});
  for (const auto& [token, symbols] : vocabulary.pieces) {
    const std::vector<Stretch> stretches = split_stretches(symbols, separator);
    const auto is_lost = [&](const Stretch& each) {
      return each.is_separated && after(each) == kNone;
    };
    if (symbols.empty() || std::any_of(stretches.begin(), stretches.end(), is_lost)) continue;
    int32_t rest = kNone;
    for (size_t i = stretches.size() - 1; i > 0; --i) {
      rests_.push_back(
          {kNone, after(stretches[i]), no_silence_, rest, add_letters(stretches[i].symbols)});
      rest = static_cast<int32_t>(rests_.size()) - 1;
    }
    rest_and_letters[token] = {rest, add_letters(stretches[0].symbols)};
    if (stretches[0].is_separated) {
      separated.push_back({token, after(stretches[0])});
    } else {
      unseparated[token] = stretches[0].symbols;
    }
  }

  Branches branches = find_branches(tree_, unseparated, vocabulary.pieces.empty());
  for (const auto& [token, symbols] : unseparated) {
    if (!is_open_) break;
    branches[kUnknown].push_back({token, kUnknown});
    if (state_after(tree_, symbols) == kNone) branches[kSeparated].push_back({token, kUnknown});
  }
  if (!two_trees) branches[kBeforeFirst] = branches[kSeparated];
  if (separator == kNone) branches[kAfterSilence] = branches[kSeparated];
  for (const Branch& branch : separated) {
    const int32_t first = branch.state == kSeparated ? kBeforeFirst : branch.state;
    branches[kBeforeFirst].push_back({branch.token, first});
    branches[kAfterSilence].push_back(branch);
    branches[kSeparated].push_back(branch);
  }
  for (const auto& [before, then] :
       {std::pair(kStart, kBeforeFirst), {kAfterWord, kAfterSilence}}) {
    if (no_silence_ != kImpossible) branches[before] = branches[then];
    for (Branch& branch : branches[before]) branch.weight = no_silence_;
    if (silence.token != kNone && silence.probability > 0) {
      branches[before].push_back({silence.token, then, std::log(silence.probability)});
    }
  }
  for (Branch& branch : rests_) complete(branch, kAfterWord);
  for (int32_t state = 0; state < tree_.size(); ++state) {
    std::vector<Branch>& list = branches[state];
    std::sort(list.begin(), list.end(), [](const Branch& a, const Branch& b) {
      return std::pair(a.token, a.state) < std::pair(b.token, b.state);
    });
    for (Branch& branch : list) {
      if (const auto own = rest_and_letters.find(branch.token); own != rest_and_letters.end()) {
        std::tie(branch.rest, branch.letters) = own->second;
      }
      complete(branch, state);
    }
  }
  branches_ = Lists(branches);
}

}  // namespace asrloss::decoding

#include "decoding/word_tree.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "decoding/path.h"
#include "fsa/trie.h"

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

}  // namespace

WordTree::WordTree(const std::vector<Spelling>& spellings, const Pieces& pieces, Silence silence,
                   int32_t separator, LanguageModel model)
    : lm_(std::move(model)),
      no_silence_(silence.token == kNone ? 0 : std::log1p(-silence.probability)) {
  // First words hang from kBeforeFirst and later ones from kSeparated, unless one tree serves both.
  const bool two_trees = std::any_of(spellings.begin(), spellings.end(), [](const Spelling& s) {
    return s.place != Spelling::kAnywhere;
  });
  Trie tree(kPrefixes);
  std::vector<std::vector<Ending>> endings;
  for (const Spelling& spelling : spellings) {
    if (spelling.symbols.empty() || lm_.guess(spelling.lm_symbol) == kImpossible) continue;
    for (const int32_t root : {kBeforeFirst, kSeparated}) {
      if (root == kBeforeFirst ? !two_trees : spelling.place == Spelling::kFirst) continue;
      const int32_t node = tree.insert(root, spelling.symbols.begin(), spelling.symbols.end());
      endings.resize(tree.size());
      endings[node].push_back({spelling.word, spelling.lm_symbol, spelling.weight});
    }
  }
  endings.resize(tree.size());
  endings_ = Lists(endings);

  promises_.assign(tree.size(), {kImpossible, kImpossible});
  for (int32_t node = tree.size() - 1; node >= kPrefixes; --node) {
    Promise& promise = promises_[tree.parent(node)];
    const auto offer = [&](Promise other) {
      promise = {std::max(promise.lm, other.lm), std::max(promise.weight, other.weight)};
    };
    offer(promises_[node]);
    for (const Ending& ending : endings[node]) offer({lm_.guess(ending.lm_symbol), ending.weight});
  }

  // A token's first stretch is a branch, and each later one is the rest of the one before.
  Pieces unseparated;
  std::vector<Branch> separated;
  std::map<int32_t, int32_t> rest_of;
  if (pieces.empty() && separator != kNone) separated.push_back({separator, kSeparated});
  for (const auto& [token, symbols] : pieces) {
    const std::vector<Stretch> stretches = split_stretches(symbols, separator);
    const auto is_lost = [&](const Stretch& stretch) {
      return stretch.is_separated && state_after(tree, stretch.symbols) == kNone;
    };
    if (std::any_of(stretches.begin(), stretches.end(), is_lost)) continue;
    int32_t rest = kNone;
    for (size_t i = stretches.size() - 1; i > 0; --i) {
      rests_.push_back({kNone, state_after(tree, stretches[i].symbols), no_silence_, {}, 0, rest});
      rest = static_cast<int32_t>(rests_.size()) - 1;
    }
    if (rest != kNone) rest_of[token] = rest;
    if (stretches[0].is_separated) {
      separated.push_back({token, state_after(tree, stretches[0].symbols)});
    } else {
      unseparated[token] = stretches[0].symbols;
    }
  }

  Branches branches = find_branches(tree, unseparated, pieces.empty());
  if (!two_trees) branches[kBeforeFirst] = branches[kSeparated];
  if (separator == kNone) branches[kAfterSilence] = branches[kSeparated];
  for (const Branch& branch : separated) {
    const int32_t first = branch.state == kSeparated ? kBeforeFirst : branch.state;
    branches[kBeforeFirst].push_back({branch.token, first});
    branches[kAfterSilence].push_back(branch);
    branches[kSeparated].push_back(branch);
  }
  for (const auto& [before, after] :
       {std::pair(kStart, kBeforeFirst), {kAfterWord, kAfterSilence}}) {
    if (no_silence_ != kImpossible) branches[before] = branches[after];
    for (Branch& branch : branches[before]) branch.weight = no_silence_;
    if (silence.token != kNone && silence.probability > 0) {
      branches[before].push_back({silence.token, after, std::log(silence.probability)});
    }
  }
  const auto look_ahead = [&](Branch& branch) {
    branch.longer =
        branch.rest == kNone ? promises_[branch.state] : Promise{kImpossible, kImpossible};
    branch.ending = kImpossible;
    for (const Ending& ending : endings[branch.state]) {
      branch.ending = std::max(branch.ending, lm_.best(ending.lm_symbol));
    }
  };
  for (Branch& branch : rests_) look_ahead(branch);
  for (std::vector<Branch>& list : branches) {
    for (Branch& branch : list) {
      if (const auto rest = rest_of.find(branch.token); rest != rest_of.end()) {
        branch.rest = rest->second;
      }
      look_ahead(branch);
    }
  }
  branches_ = Lists(branches);
}

}  // namespace asrloss::decoding

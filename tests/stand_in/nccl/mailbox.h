// The folder, named by a unique id, through which the ranks of one communicator pass bytes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "../driver/api.h"

namespace stand_in {

UniqueId new_unique_id();

// What a rank says of itself when it joins.
struct Member {
    int ranks, rank, ordinal;
};

class Mailbox {
public:
    // Makes the folder, unless another rank has.
    Mailbox(const UniqueId& id, Member self);

    // All who have joined, this rank included, in the order they came.
    std::vector<Member> members() const;

    // Each rank posts one part a round, once it has read every part of the round before.
    void post(uint64_t round, std::string_view head, std::string_view body) const;
    bool has_every_part(uint64_t round) const;
    std::string part(uint64_t round, int rank) const;

    // The last rank to leave removes the folder.
    void leave() const;

    const Member self;

private:
    std::string part_path(uint64_t round, int rank) const;

    const std::string folder;
};

}  // namespace stand_in

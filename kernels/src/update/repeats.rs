//! Tells the slots that may occur more than once in a step from those that surely do not. Most rows of
//! a step have one gradient, and two bits find that out much sooner than a hash table.

/// With this many for each slot, few lone ones look repeated.
const BITS_PER_SLOT: usize = 32;

#[derive(Default)]
pub struct Repeats {
    /// By a slot's hash: whether one has been seen, and whether a second has.
    words: Vec<[u64; 2]>,
    shift: u32,
    /// The indices of a list's slots, as `divide` has left them.
    indices: [Vec<u32>; 2],
}

impl Repeats {
    pub fn count<'a>(&mut self, lists: impl Iterator<Item = &'a [u32]> + Clone) {
        let slots: usize = lists.clone().map(<[u32]>::len).sum();
        let bits = (slots * BITS_PER_SLOT).next_power_of_two().max(64);
        self.shift = 64 - bits.trailing_zeros();
        self.words.clear();
        self.words.resize(bits / 64, [0; 2]);
        let (words, shift) = (&mut self.words[..], self.shift);
        for list in lists {
            for &slot in list {
                let (word, bit) = place_of(slot, shift);
                let [once, twice] = &mut words[word];
                *twice |= *once & 1 << bit;
                *once |= 1 << bit;
            }
        }
    }

    /// The indices of the slots that occur once among all the lists, and those of the others.
    pub fn divide(&mut self, list: &[u32]) -> [&[u32]; 2] {
        self.indices.iter_mut().for_each(|it| it.resize(it.len().max(list.len()), 0));
        let [lone, others] = self.indices.each_mut().map(|it| &mut it[..list.len()]);
        let (words, shift, mut repeated) = (&self.words[..], self.shift, 0);
        for (index, &slot) in list.iter().enumerate() {
            let (word, bit) = place_of(slot, shift);
            (lone[index - repeated], others[repeated]) = (index as u32, index as u32);
            repeated += (words[word][1] >> bit & 1) as usize;
        }
        [&lone[..list.len() - repeated], &others[..repeated]]
    }
}

#[inline(always)]
fn place_of(slot: u32, shift: u32) -> (usize, u32) {
    let hash = u64::from(slot).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> shift;
    ((hash / 64) as usize, (hash % 64) as u32)
}

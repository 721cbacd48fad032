//! Which requests have been applied, so that one that is sent again is applied only once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

/// A server on its own forgets the less recent half of its sessions when it has this many.
const MAX_SESSIONS: usize = 1 << 16;

type Shared = Arc<Mutex<Session>>;

/// In a job each rank has one. A server on its own has one for each id, since any number of
/// clients may use it under one rank.
#[derive(Default)]
pub struct Sessions {
    /// Each with the value of `uses` at its latest use.
    by_key: HashMap<(u32, u64), (u64, Shared)>,
    uses: u64,
}

impl Sessions {
    /// The result is to be held while a request is applied.
    pub fn get(&mut self, rank: u32, id: u64, rules: SessionRules) -> Shared {
        if self.by_key.len() >= MAX_SESSIONS {
            let mut times = Vec::from_iter(self.by_key.values().map(|&(time, _)| time));
            let median = *times.select_nth_unstable(MAX_SESSIONS / 2).1;
            self.by_key.retain(|_, (time, _)| *time >= median);
        }
        self.uses += 1;
        let (time, session) =
            self.by_key.entry((rank, if rules.ascend { 0 } else { id })).or_default();
        *time = self.uses;
        Arc::clone(session)
    }
}

#[derive(Clone, Copy)]
pub struct SessionRules {
    /// In a job, the process that takes a rank over has a higher id, which shuts the earlier one out.
    pub ascend: bool,
    /// Whether this server has taken the place of one that had their earlier requests.
    pub are_under_way: bool,
}

/// Which of a worker's requests have been applied, so that one sent again is not applied again.
#[derive(Default)]
pub struct Session {
    id: u64,
    applied: u64,
}

impl Session {
    /// Whether request `sequence` of the session `id` is new, and not the latest one repeated.
    pub fn is_new(&self, id: u64, sequence: u64, rules: SessionRules) -> Result<bool, String> {
        let due = match self.id {
            known if known == id => self.applied,
            known if known > id && rules.ascend => {
                return Err("this worker has been replaced".into());
            }
            0 if rules.are_under_way => sequence,
            _ => 0,
        };
        match due.checked_sub(sequence) {
            Some(behind @ 0..=1) => Ok(behind == 0),
            _ => Err(format!("the header's sequence is {sequence}, but this server expects {due}")),
        }
    }

    pub fn note_applied(&mut self, id: u64, sequence: u64) {
        *self = Self { id, applied: sequence + 1 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_in_use_outlasts_any_number_of_others() {
        let (mut sessions, rules) =
            (Sessions::default(), SessionRules { ascend: false, are_under_way: false });
        sessions.get(0, 1, rules).lock().unwrap().note_applied(1, 0);
        for other in 2..3 * MAX_SESSIONS as u64 {
            sessions.get(0, other, rules).lock().unwrap().note_applied(other, 0);
            if other % 1000 == 0 {
                assert_eq!(
                    sessions.get(0, 1, rules).lock().unwrap().is_new(1, 0, rules),
                    Ok(false)
                );
            }
        }
        assert!(sessions.by_key.len() <= MAX_SESSIONS);
    }
}

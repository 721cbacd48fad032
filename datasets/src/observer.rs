//! How loading reports its progress, since this crate prints nothing.

pub trait Observer {
    fn note(&self, text: &str);
    fn downloading(&self, done_bytes: u64, total_bytes: Option<u64>);
}

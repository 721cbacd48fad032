//! Where the servers are. An address changes when its server is replaced, and is empty meanwhile.

use tokio::sync::watch;

#[derive(Clone)]
pub struct Addresses(watch::Receiver<Vec<String>>);

impl From<watch::Receiver<Vec<String>>> for Addresses {
    fn from(addresses: watch::Receiver<Vec<String>>) -> Self {
        Self(addresses)
    }
}

impl From<Vec<String>> for Addresses {
    fn from(fixed: Vec<String>) -> Self {
        Self(watch::channel(fixed).1)
    }
}

impl Addresses {
    pub fn count(&self) -> usize {
        self.0.borrow().len()
    }

    /// Waits until the server has one. The scheduler ends the job if no replacement comes.
    pub async fn of(&self, server: usize) -> String {
        self.wait_for(server, |address| !address.is_empty()).await
    }

    /// Completes when the server is no longer at `address`.
    pub async fn moved_from(&self, server: usize, address: &str) {
        self.wait_for(server, |now| now != address).await;
    }

    async fn wait_for(&self, server: usize, is_wanted: impl Fn(&str) -> bool) -> String {
        let mut addresses = self.0.clone();
        let found =
            addresses.wait_for(|all| is_wanted(&all[server])).await.map(|all| all[server].clone());
        match found.ok() {
            Some(address) => address,
            None => std::future::pending().await,
        }
    }
}

//! Where a daemon listens, and what it tells the others to connect to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use sparsemill_core::settings::{ClusterSettings, check_address, is_unspecified, join_address};
use sparsemill_core::{Failure, Result};
use sparsemill_proto::{Access, transport};

use crate::cli::DaemonArgs;
use crate::{console, variable};

const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub struct BoundListener {
    pub listener: TcpListener,
    /// Never `0.0.0.0` or `[::]`.
    pub advertised: String,
}

pub fn of_scheduler(
    args: &DaemonArgs,
    cluster: &ClusterSettings,
    access: &Access,
) -> Result<BoundListener> {
    let listener = match &args.listen {
        Some(address) => transport::listen(address, "--listen", access)?,
        None => transport::listen(&cluster.scheduler, "cluster.scheduler", access)?,
    };
    let (host, _) = cluster.scheduler.rsplit_once(':').unwrap_or_default();
    let is_loopback = listener.local_addr().is_ok_and(|bound| bound.ip().is_loopback());
    if is_loopback
        && args.listen.is_none()
        && host != "localhost"
        && cluster.scheduler.parse::<SocketAddr>().is_err()
    {
        console::warn(format_args!(
            "here {host} is a loopback address, so no other host can reach the scheduler; \
             if any has to, give cluster.scheduler an IP address"
        ));
    }
    open(listener, args.advertise.clone(), || Ok(host.into()))
}

/// Unless told otherwise, a server is at the address from which this host reaches the scheduler. So
/// it stays on loopback if the scheduler does.
pub fn of_server(
    args: &DaemonArgs,
    cluster: &ClusterSettings,
    access: &Access,
) -> Result<BoundListener> {
    let node = variable("DMLC_NODE_HOST").map(|host| join_address(&host, 0));
    let invalid =
        |fix| Failure::input(format!("DMLC_NODE_HOST must be a host of this machine; {fix}"));
    let node = node.map(|address| check_address(&address).map_err(invalid)).transpose()?;
    let listener = match (&args.listen, variable("DMLC_INTERFACE"), &node) {
        (Some(address), ..) => transport::listen(address, "--listen", access)?,
        (None, Some(name), _) => {
            transport::listen(&join_address(&of_interface(&name)?, 0), "DMLC_INTERFACE", access)?
        }
        (None, None, Some(address)) => transport::listen(address, "DMLC_NODE_HOST", access)?,
        (None, None, None) => {
            transport::listen(&join_address(&towards_scheduler(cluster)?, 0), "--listen", access)?
        }
    };
    open(listener, args.advertise.clone().or(node), || towards_scheduler(cluster))
}

/// `own_host` names this machine, for a listener that is on all of its addresses.
fn open(
    listener: TcpListener,
    advertise: Option<String>,
    own_host: impl FnOnce() -> Result<String>,
) -> Result<BoundListener> {
    let bound = listener.local_addr().map_err(Failure::run)?;
    let advertised = match advertise {
        Some(address) => address
            .strip_suffix(":0")
            .map_or(address.clone(), |host| join_address(host, bound.port())),
        None if bound.ip().is_unspecified() => match own_host()? {
            host if bound.is_ipv4() && host.contains(':') => {
                return Err(Failure::input(format!(
                    "the job uses IPv6, so listen on [::] and not on {bound}"
                )));
            }
            host => join_address(&host, bound.port()),
        },
        None => bound.to_string(),
    };
    if is_unspecified(&advertised) {
        return Err(Failure::input(format!(
            "nobody can connect to {advertised}; advertise a name or address of this host, or nothing"
        )));
    }
    Ok(BoundListener { listener, advertised })
}

/// Keeps trying, since the name of a host that is starting may not be known yet.
pub fn resolve(address: &str, timeout: Duration) -> Result<Vec<SocketAddr>> {
    let deadline = Instant::now() + timeout;
    loop {
        match address.to_socket_addrs() {
            Ok(found) => return Ok(found.collect()),
            Err(cause) if Instant::now() > deadline => {
                return Err(Failure::input(format!(
                    "cannot look up {address}: {cause}; correct cluster.scheduler"
                )));
            }
            Err(_) => std::thread::sleep(RETRY_PAUSE),
        }
    }
}

/// Connecting a UDP socket picks a route, and sends nothing.
fn towards_scheduler(cluster: &ClusterSettings) -> Result<String> {
    let route = |to: &SocketAddr| {
        let any = if to.is_ipv4() {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(to).and_then(|()| socket.local_addr()).ok()
    };
    let from = resolve(&cluster.scheduler, cluster.timeout)?.iter().find_map(route);
    from.map(|from| from.ip().to_string()).ok_or_else(|| {
        let scheduler = &cluster.scheduler;
        Failure::run(format!(
            "this host has no route to the scheduler at {scheduler}; correct cluster.scheduler"
        ))
    })
}

/// IPv4 if the interface has both kinds.
fn of_interface(name: &str) -> Result<String> {
    let all = if_addrs::get_if_addrs().map_err(Failure::run)?;
    let own = all.iter().filter(|interface| interface.name == name).map(|interface| interface.ip());
    own.min().map(|ip| ip.to_string()).ok_or_else(|| {
        let mut names = Vec::from_iter(all.iter().map(|interface| &*interface.name));
        names.sort_unstable();
        names.dedup();
        Failure::input(format!(
            "DMLC_INTERFACE is {name}, but the interfaces with an address are {}",
            names.join(", ")
        ))
    })
}

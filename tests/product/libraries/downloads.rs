//! Whom a download trusts, and which proxy it takes. Every server is on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use tokio::runtime::Runtime;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use crate::harness::{Outcome, PROGRAM, Sandbox};

/// What is said of a download that came whole, since no server here has the real archive.
const ARRIVED: &str = "has sha256";

fn fetch(sandbox: &Sandbox, mirror: &str, variables: &[(&str, &str)]) -> Outcome {
    let mut command = sandbox.command(PROGRAM);
    command.args(["data", "fetch", "ml-100k"]).env_clear().envs(variables.iter().copied());
    command.env("SPARSEMILL_CACHE", "cache").env("SPARSEMILL_MOVIELENS_URL", mirror);
    sandbox.spawn(&mut command).finish()
}

/// Writes its certificate to `file`, and returns its address. It answers anything with an empty page.
fn serve_https(sandbox: &Sandbox, runtime: &Runtime, file: &str, last_year: i32) -> String {
    let mut parameters = CertificateParams::new(["127.0.0.1".into()]).unwrap();
    parameters.not_after = date_time_ymd(last_year, 1, 1);
    let key = KeyPair::generate().unwrap();
    let certificate = parameters.self_signed(&key).unwrap().pem();
    sandbox.write(file, &certificate);
    let tls = ServerTlsConfig::new().identity(Identity::from_pem(certificate, key.serialize_pem()));
    let _within = runtime.enter();
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = format!("https://{}", incoming.local_addr().unwrap());
    let server = Server::builder().accept_http1(true).tls_config(tls).unwrap();
    runtime.spawn(server.serve_with_incoming(tonic::service::Routes::default(), incoming));
    address
}

#[test]
fn the_systems_authorities_are_trusted_and_a_bad_certificate_names_the_way_round() {
    let (sandbox, runtime) =
        (Sandbox::new(), sparsemill_proto::transport::runtime("mirror", 1).unwrap());
    let valid = serve_https(&sandbox, &runtime, "valid.pem", 3000);
    let lapsed = serve_https(&sandbox, &runtime, "lapsed.pem", 2001);
    let fetch = |mirror, trusted| fetch(&sandbox, mirror, &[("SSL_CERT_FILE", trusted)]);
    fetch(&valid, "valid.pem").failed(1, &[ARRIVED]);
    fetch(&valid, "lapsed.pem").failed(1, &["certificate", "SSL_CERT_FILE"]);
    fetch(&valid, "absent.pem").failed(1, &["ca-certificates"]);
    fetch(&lapsed, "lapsed.pem").failed(1, &["expired", "SPARSEMILL_MOVIELENS_URL"]);
}

/// Answers every request with `status`, once `greet` has run. Returns its address.
fn serve_http(host: &str, status: &'static str, greet: fn(&mut TcpStream)) -> String {
    let listener = TcpListener::bind((host, 0)).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            greet(&mut stream);
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            lines.take_while(|line| !line.is_empty()).for_each(drop);
            write!(stream, "HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n").unwrap();
        }
    });
    address
}

/// Lets a SOCKS 5 client in with no password, and says that its IPv4 target is connected.
fn greet_as_socks(stream: &mut TcpStream) {
    let mut greeting = [0; 2];
    stream.read_exact(&mut greeting).unwrap();
    stream.read_exact(&mut vec![0; greeting[1].into()]).unwrap();
    stream.write_all(&[5, 0]).unwrap();
    stream.read_exact(&mut [0; 10]).unwrap();
    stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
}

#[test]
fn the_proxy_is_the_one_that_curl_would_take() {
    let sandbox = Sandbox::new();
    // Only 127.0.0.1 itself is known to be out of a proxy's reach.
    let mirror = format!("http://{}", serve_http("127.0.0.2", "404 Direct", |_| {}));
    let [first, second] = ["410 First", "418 Second"]
        .map(|status| format!("socks5://{}", serve_http("127.0.0.1", status, greet_as_socks)));
    for (variables, phrase) in [
        (&[("ALL_PROXY", &*first)][..], "status: 410"),
        (&[("ALL_PROXY", &first), ("http_proxy", &second)], "status: 418"),
        (&[("https_proxy", &second)], "status: 404"),
        (&[("ALL_PROXY", &first), ("NO_PROXY", "localhost, 127.0.0.2")], "status: 404"),
        // The end of an address stands in for a domain, which would need a name server.
        (&[("ALL_PROXY", &first), ("no_proxy", "0.2")], "status: 404"),
        (&[("ALL_PROXY", "sock5://127.0.0.1:1")], "ALL_PROXY is not the address"),
    ] {
        fetch(&sandbox, &mirror, variables).failed(1, &[phrase]);
    }
}

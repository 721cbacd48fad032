//! Downloads, from a server on loopback.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::time::Duration;

use sha2::{Digest, Sha256};
use sparsemill_core::settings::ARCHIVE_NAMES;

use super::*;
use crate::archive::{Archive, hex};

fn archive() -> (Archive, Vec<u8>) {
    let bytes = zip(&[("ml-test/ratings.dat", "1::2::3::4\n1::3::3::5\n")]);
    (Archive { name: "ml-test", sha256: hex(&Sha256::digest(&bytes)).leak() }, bytes)
}

fn response(promised_bytes: usize, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {promised_bytes}\r\n\r\n");
    [head.as_bytes(), body].concat()
}

/// Answers one request, stays connected for `linger`, and refuses any other.
fn serving_once(response: Vec<u8>, linger: Duration) -> Sandbox {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut sandbox = Sandbox::new();
    sandbox.loader.base_url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        drop(listener);
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        assert_eq!(request[0], "GET /ml-test.zip HTTP/1.1");
        stream.write_all(&response).unwrap();
        std::thread::sleep(linger);
    });
    sandbox
}

#[track_caller]
fn assert_fails_cleanly(sandbox: &Sandbox, phrases: &[&str]) {
    let error = sandbox.loader.fetch_archive(archive().0, &sandbox.log).unwrap_err();
    assert!(!error.is_bad_input());
    assert!(phrases.iter().all(|phrase| error.to_string().contains(phrase)), "{error}");
    assert_eq!(files_ending(&sandbox.path("cache"), ""), [sandbox.path("cache/ml-test.zip.lock")]);
}

#[test]
fn openers_that_start_together_download_once() {
    let (archive, bytes) = archive();
    let sandbox = serving_once(response(bytes.len(), &bytes), Duration::ZERO);
    let Sandbox { loader, settings, log, .. } = &sandbox;
    std::thread::scope(|scope| {
        for opener in [(); 4].map(|()| scope.spawn(|| loader.open_archive(archive, settings, log)))
        {
            let data = opener.join().unwrap().unwrap();
            assert_eq!(listing(&data), ["1: 2 | 3"]);
            assert!(data.summary().to_string().contains("GroupLens"));
        }
    });
    assert_eq!((log.count("Downloading"), log.count("commercial use")), (1, 1));
    let size = bytes.len() as u64;
    assert_eq!(log.progress.lock().unwrap().last(), Some(&(size, Some(size))));
    assert_eq!(fs::read(loader.fetch_archive(archive, log).unwrap()).unwrap(), bytes);
}

#[test]
fn a_wrong_sum_is_reported_with_both_sums() {
    let sandbox = serving_once(response(5, b"other"), Duration::ZERO);
    assert_fails_cleanly(&sandbox, &[archive().0.sha256, &hex(&Sha256::digest("other"))]);
}

#[test]
fn with_no_server_the_message_says_where_to_put_the_zip() {
    let mut sandbox = Sandbox::new();
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    sandbox.loader.base_url = format!("http://{closed}");
    let place = format!("save it as {}", sandbox.path("cache/ml-test.zip").display());
    assert_fails_cleanly(&sandbox, &[&format!("http://{closed}/ml-test.zip"), &place]);
}

#[test]
fn a_missing_cut_off_or_oversized_body_leaves_nothing() {
    let endless = [&b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"[..], &[b'x'; 2_000]].concat();
    for (response, phrase) in [
        (b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n".to_vec(), "404"),
        (response(100, b"part"), "broke off after 4 bytes"),
        (response(1_001, b""), "over 1000 bytes"),
        (endless, "over 1000 bytes"),
    ] {
        let mut sandbox = serving_once(response, Duration::ZERO);
        sandbox.loader.limits.max_bytes = 1_000;
        assert_fails_cleanly(&sandbox, &[phrase]);
    }
}

#[test]
fn a_silent_server_is_given_up_on() {
    for response in [Vec::new(), response(100, b"part")] {
        let mut sandbox = serving_once(response, Duration::from_secs(20));
        sandbox.loader.limits.stall = Duration::from_millis(200);
        assert_fails_cleanly(&sandbox, &["timeout"]);
    }
}

#[test]
fn a_zip_placed_by_hand_is_checked_even_after_use_as_a_path() {
    let ((archive, bytes), sandbox) = (archive(), Sandbox::new());
    let open = || sandbox.loader.open_archive(archive, &sandbox.settings, &sandbox.log);
    sandbox.write("cache/ml-test.zip", bytes);
    assert_eq!(listing(&open().unwrap()), ["1: 2 | 3"]);
    sandbox.write("cache/ml-test.zip", zip(&[("u.data", "7,8\n")]));
    assert_eq!(listing(&sandbox.open("cache/ml-test.zip").unwrap()), ["7: 8"]);
    assert_refused(open(), archive.sha256);
    assert_refused(sandbox.loader.fetch_archive(archive, &sandbox.log), archive.sha256);
}

#[test]
fn every_listed_name_has_a_sum_and_others_get_the_list() {
    assert!(ARCHIVE_NAMES.iter().all(|name| Archive::named(name).unwrap().sha256.len() == 64));
    let sandbox = Sandbox::new();
    assert_refused(sandbox.loader.fetch("ml-2m", &sandbox.log), "ml-100k, ml-latest-small, ml-1m");
}

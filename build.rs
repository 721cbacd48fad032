//! Lets the tests that need real data report themselves as skipped when there is none.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(real_data)");
    println!("cargo::rerun-if-env-changed=SPARSEMILL_TEST_DATA");
    if std::env::var_os("SPARSEMILL_TEST_DATA").is_some_and(|folder| !folder.is_empty()) {
        println!("cargo::rustc-cfg=real_data");
    }
}

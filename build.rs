//! Lets tests report themselves as skipped when the data, the Python or the S3 server that they need is absent.

fn main() {
    for (variable, flag) in [
        ("SPARSEMILL_TEST_DATA", "real_data"),
        ("SPARSEMILL_TEST_PYTHON", "python"),
        ("SPARSEMILL_TEST_WEED", "s3"),
    ] {
        println!("cargo::rustc-check-cfg=cfg({flag})");
        println!("cargo::rerun-if-env-changed={variable}");
        if std::env::var_os(variable).is_some_and(|value| !value.is_empty()) {
            println!("cargo::rustc-cfg={flag}");
        }
    }
}

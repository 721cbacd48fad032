//! Lets tests report themselves as skipped when the data, the Python, the S3 server or the CPU that they
//! need is absent.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(bf16)");
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512bf16") {
        println!("cargo::rustc-cfg=bf16");
    }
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

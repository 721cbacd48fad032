//! Generates the gRPC code. `protox` stands in for `protoc`, so that building needs only Rust.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=sparsemill");
    let files = ["sparsemill/v1/scheduler.proto", "sparsemill/v1/server.proto"];
    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}

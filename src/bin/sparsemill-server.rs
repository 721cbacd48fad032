fn main() {
    sparsemill::main(Some("server"))
}

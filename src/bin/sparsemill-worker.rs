fn main() {
    sparsemill::main(Some("worker"))
}

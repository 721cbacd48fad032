fn main() {
    sparsemill::main(Some("scheduler"))
}

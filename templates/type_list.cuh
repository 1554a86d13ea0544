template <class Input, class Output, class Weight = void>
struct Types {};

template <class... Entries>
struct TypeList {};

template <class A, class B>
inline constexpr bool kSameType = false;
template <class A>
inline constexpr bool kSameType<A, A> = true;
